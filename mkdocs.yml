site_name: fepipe
site_dir: build/site
# The pages then also open from disk.
use_directory_urls: false
exclude_docs: |
  *.py
  *.txt
  __pycache__/

nav:
  - Getting started: index.md
  - Guides:
      - A folder of images: images.md
      - A table: tables.md
      - A pretrained model: finetuning.md
      - Data in shards: shards.md
      - A script you already have: watch.md
      - Debugging by symptom: debugging.md
      - Your own op and Trace: writing.md
      - Resuming, logging and tuning: training.md
      - Object detection: detection.md
      - One GPU or several: gpu.md
      - Export: export.md
      - Coming from FastEstimator: migrating.md
  - Concepts: concepts.md
  - Performance: performance.md
  - Reference:
      - fepipe: api/fepipe.md
      - datasets: api/datasets.md
      - ops.numpyop: api/numpyop.md
      - ops.tensorop: api/tensorop.md
      - traces: api/traces.md
      - debug: api/debug.md
      - backends: api/backends.md
      - Other modules: api/other.md
      - Returned classes: api/results.md
      - The command: api/command.md
      - Check codes: api/checks.md
      - Stored formats: api/formats.md
  - Inside fepipe:
      - Architecture: architecture.md
      - Developing: developing.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra:
  generator: false
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/reference.py]
            filters: public
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            merge_init_into_class: true
            separate_signature: true
            line_length: 100
            show_root_heading: true
            show_source: false
            show_attribute_values: false
            show_bases: false
