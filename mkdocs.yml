site_name: rllib-mbmpo
site_dir: build/site
strict: true
use_directory_urls: false
exclude_docs: "*.dot"
hooks: [ci/site.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

nav:
  - Overview: index.md
  - Tutorials:
      - tutorials/own-env.md
      - tutorials/plant-log.md
      - tutorials/rllib-and-tune.md
  - How to:
      - your-env.md
      - troubleshooting.md
      - own-loop.md
      - logged-data.md
      - real-plant.md
      - fleets.md
      - own-parts.md
      - learned-model.md
      - deployment.md
      - clusters.md
      - migrating.md
  - Explanation:
      - algorithm.md
      - architecture.md
      - benchmarks.md
  - Reference:
      - api.md
      - config.md
      - command-line.md
      - metrics.md
      - changelog.md
not_in_nav: source/**

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
