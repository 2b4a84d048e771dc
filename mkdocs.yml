site_name: jaxgrad
site_description: Fast, exact per-example gradients, sliding windows and many small networks, on JAX.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [jaxgrad, notebooks, CONTRIBUTING.md]
extra_css: [extra.css]

theme:
  name: material
  font: false  # The site then loads nothing from another host.
  icon:
    logo: material/triangle-down-outline
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.tabs, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light mode}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search:
      separator: '[\s\-.,()=]+'  # So that "fit" finds "jg.fit(model)".
  - mkdocstrings:
      custom_templates: docs/templates
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_", "!^tree_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 1000  # The browser wraps a signature, in fewer lines than a formatter.
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Guides:
      - Coming from PyTorch: from-pytorch.md
      - The first call: first-call.md
      - Data: data.md
      - Training: training.md
      - Losses that see the model: objectives.md
      - Scoring a pool:
          - Per-example gradients: gradients.md
          - Sums over examples: sums.md
          - Active learning: active-learning.md
          - Influence: influence.md
      - Time series:
          - Windows: windows.md
          - Forecasting: forecasting.md
      - Many networks:
          - Sweeps, stacks and trees: many-networks.md
          - Coordinate networks: coordinate-networks.md
      - Files and compatibility: files.md
      - Devices and machines: devices.md
      - FAQ: faq.md
  - Notebooks:
      - Scoring a pool: notebooks/1-active-learning.md
      - Forecasting: notebooks/2-windows.md
      - Many networks: notebooks/3-many-networks.md
  - Reference:
      - reference/index.md
      - Models: reference/models.md
      - Gradients: reference/gradients.md
      - Sums over examples: reference/sums.md
      - Selection and influence: reference/selection.md
      - Windows and forecasts: reference/windows.md
      - Training: reference/training.md
      - Files: reference/files.md
      - Inputs: reference/inputs.md
      - Conversion from PyTorch: reference/conversion.md
      - The file format: reference/format.md
  - Benchmarks:
      - benchmarks/index.md
      - Gradients: benchmarks/gradients.md
      - Selection: benchmarks/selection.md
      - Training: benchmarks/training.md
      - Windows: benchmarks/windows.md
      - Many networks: benchmarks/networks.md
      - PyTorch models: benchmarks/pytorch.md
      - Devices: benchmarks/devices.md
  - Contributing:
      - Working on jaxgrad: CONTRIBUTING.md
      - Architecture: architecture.md
