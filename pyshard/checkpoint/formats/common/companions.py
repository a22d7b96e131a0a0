"""Looking into the files that a checkpoint keeps as they are."""

from typing import Any

from pyshard.checkpoint.containers import paddle_file
from pyshard.checkpoint.contents import Contents
from pyshard.checkpoint.streaming.stored import StoredArray


def paddle_tree(contents: Contents, name: str) -> Any:
    """None if there is no such file. After a stay in our own format it is parsed again."""
    if contents.leftovers is not None and name in contents.leftovers.companion_trees:
        return contents.leftovers.companion_trees[name]
    data = contents.companions.get(name)
    return paddle_file.load_within(data) if isinstance(data, StoredArray) else None
