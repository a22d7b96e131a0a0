from pyshard.cli import main

main()
