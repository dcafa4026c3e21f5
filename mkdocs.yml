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
  - Concepts: concepts.md
  - Writing an op or a Trace: writing.md
  - Debugging:
      - By symptom: debugging.md
      - Watching a script: watch.md
      - Checks: checks.md
      - Loss spikes: spikes.md
      - Where two runs part: diff.md
      - Wrong labels and past batches: labels.md
      - Explaining predictions: explaining.md
      - Tensor diagnostics: diagnostics.md
      - In any training loop: debug-tools.md
      - Summaries and the report: report.md
  - Data:
      - Datasets and files: data.md
      - Stock datasets: stock.md
      - Sharded files: shards.md
      - Streams: streams.md
      - The Pipeline: pipeline.md
      - NumpyOps: ops.md
  - Training:
      - Fine-tuning: finetuning.md
      - Object detection: detection.md
      - The Network: network.md
      - Traces: traces.md
      - BLEU, calibration and label codes: calibration.md
      - Exact resume: resume.md
      - Hyperparameter search: search.md
      - Large inputs: large.md
      - Export: export.md
  - Performance: performance.md
  - GPUs: gpu.md
  - Scaling: scaling.md
  - Migrating: migrating.md
  - Inside fepipe:
      - Stored formats: formats.md
      - Architecture: architecture.md
      - Internals: internals.md
      - Developing: developing.md
  - API reference:
      - fepipe: api/fepipe.md
      - datasets: api/datasets.md
      - ops.numpyop: api/numpyop.md
      - ops.tensorop: api/tensorop.md
      - traces: api/traces.md
      - debug: api/debug.md
      - backends: api/backends.md
      - Other modules: api/other.md
      - Returned classes: api/results.md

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
