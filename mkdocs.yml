site_name: Stepwell
site_dir: build/site
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
hooks:
  - docs/hooks.py

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            preload_modules: [_stepwell_run]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
            filters: ["!^_"]

nav:
  - index.md
  - Getting started:
      - getting-started/installation.md
      - getting-started/tutorial.md
      - getting-started/switching.md
  - Guides:
      - guides/sb3.md
      - guides/run.md
      - guides/resuming.md
      - guides/batched-simulators.md
      - guides/own-loop.md
      - guides/rllib.md
      - guides/multi-agent.md
      - guides/slow-resets.md
      - guides/flaky-simulators.md
      - guides/preemption.md
      - guides/language-agents.md
      - guides/evaluation.md
      - guides/snapshots.md
      - guides/several-machines.md
  - Concepts:
      - concepts/autoreset.md
      - concepts/workers.md
      - concepts/failures.md
      - concepts/replay.md
      - concepts/state.md
      - concepts/architecture.md
  - Reference:
      - reference/api.md
      - reference/options.md
      - reference/commands.md
      - reference/troubleshooting.md
      - Differences: reference/differences.md
      - reference/performance.md
      - reference/formats.md
