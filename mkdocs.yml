site_name: jaxcheck
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - tutorial.md
  - verdicts.md
  - Jobs:
      - kernels.md
      - porting.md
      - science.md
      - sweeps.md
      - hunts.md
      - training.md
      - devices.md
      - pytest.md
      - command-line.md
      - migrating.md
  - Reference:
      - api.md
      - limits.md
      - how-it-works.md
      - benchmarks.md
      - audit.md
      - contributing.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            filters: ["!^_"]
