# `mkdocs serve` shows the manual, and `mkdocs build` also checks its links.
site_name: Forebay
site_description: A data loader that keeps accelerators fed
site_dir: target/site
strict: true
exclude_docs: |
  *.py
  requirements.txt
  __pycache__/
not_in_nav: |
  /source/
hooks: [docs/source_pages.py]
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # so that the site loads nothing from elsewhere
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.integrate]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: teal }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal }

markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences

nav:
  - Start: index.md
  - Guides:
      - guides/images.md
      - guides/language-models.md
      - guides/tables.md
      - guides/own-dataset.md
      - guides/mixing.md
      - guides/training.md
      - guides/hugging-face.md
      - guides/migrating.md
      - guides/idle-gpu.md
      - guides/preparing-data.md
      - guides/service.md
      - guides/deploying.md
  - Concepts:
      - concepts/pipelines.md
      - concepts/guarantees.md
      - concepts/shuffling.md
      - concepts/indexing.md
      - concepts/memory.md
      - concepts/architecture.md
  - Reference:
      - reference/sources.md
      - reference/stages.md
      - reference/loader.md
      - reference/commands.md
      - reference/pipeline-files.md
      - reference/formats.md
      - reference/storage.md
      - reference/conditions.md
      - reference/tokenizers.md
      - reference/python.md
      - reference/security.md
      - reference/monitoring.md
      - alerts.md
      - reference/protocol.md
      - reference/performance.md
      - upgrading.md
