site_name: pyshard
site_description: Train, reshard and convert class-sharded (Partial FC) face-recognition heads
site_dir: build/site
# With this setting and no web fonts, the pages also open straight from the disk.
use_directory_urls: false
strict: true

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - tools/site_hooks.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warn_missing_types: false, returns_multiple_items: false}
            docstring_section_style: list
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - toc: {permalink: true, toc_depth: 2}
  - pymdownx.superfences

nav:
  - Start:
      - Overview: README.md
      - install.md
      - Tutorial: tutorial.md
  - Train:
      - packing.md
      - trainer.md
      - training.md
      - noisy-labels.md
      - auditing.md
      - resuming.md
      - data.md
      - gpu.md
      - insightface.md
      - frameworks.md
      - paddle.md
  - Convert checkpoints:
      - converting.md
      - backbones.md
      - remapping.md
      - storage.md
      - arrays.md
  - Use a trained model:
      - loading.md
      - evaluating.md
      - ijb.md
      - embedding.md
      - exporting.md
      - quantization.md
      - inputs.md
      - models.md
  - Reference:
      - reference/commands.md
      - Python API:
          - reference/pyshard.md
          - reference/optim.md
          - reference/compat.md
          - reference/data.md
          - reference/models.md
          - reference/paddle.md
          - reference/lightning.md
          - reference/types.md
      - formats.md
      - file-format.md
  - Performance:
      - benchmarks.md
      - measuring.md
  - Project:
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
