site_name: gcn_ext
theme:
  name: readthedocs
  highlightjs: false
nav:
  - Start: index.md
  - Moving from the built-ins: migrating.md
  - Any PyG layer: any-layer.md
  - Variants: variants.md
  - GCN's relatives: relatives.md
  - Your own layer: graphs.md
  - Chebyshev filters and λ: chebyshev.md
  - Spectral filters: filters.md
  - Dense and per-sample graphs: dense.md
  - Models and coarsening: models.md
  - Training options: training.md
  - Sampling and several machines: scaling.md
  - torch's tools and versions: compatibility.md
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
