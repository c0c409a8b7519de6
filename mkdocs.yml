site_name: gcn_ext
theme:
  name: readthedocs
  highlightjs: false
nav:
  - Start: index.md
  - Converting a model: migrating.md
  - Any PyG layer: any-layer.md
  - Layers and models: layers.md
  - Your own layer: graphs.md
  - Spectral filters: filters.md
  - Sampling and several machines: scaling.md
  - On a GPU: gpu.md
  - Examples: examples.md
  - Performance: performance.md
  - API: api.md
  - Architecture: architecture.md
exclude_docs: "*.py"
extra_css: [style.css]
validation:
  anchors: warn
markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            inherited_members: [forward, predict_proba, response, __init__]
            filters: ["!^_[^_]", "!^__(repr|str)__", "!^message$", "!extra_repr"]
            docstring_section_style: list
