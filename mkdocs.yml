site_name: manyways
site_description: Async strategies that spend extra model calls to get better answers.
site_dir: build/site
strict: true
use_directory_urls: false # so that the built pages open from the disk

theme:
  name: readthedocs
  highlightjs: false # it would come from a CDN
  navigation_depth: 3

nav:
  - index.md
  - Get a better answer:
      - tutorial.md
      - modules.md
      - choosing.md
      - strategies.md
      - tuning.md
      - serving.md
      - services.md
      - deployment.md
  - Label a file:
      - datasets.md
      - batches.md
      - ray.md
  - Run agents:
      - your-agent.md
      - agents.md
      - dspy.md
  - Look it up:
      - models.md
      - replies.md
      - spending.md
      - comparing.md
      - testing.md
      - extending.md
      - reference.md
      - benchmarks.md
      - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [.ci/manual.py]
extra_css: [manual.css]

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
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
            filters: ["!^_"]
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false # most are private
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
