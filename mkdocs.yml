site_name: mlx-lattice
site_description: Sparse convolution for MLX
exclude_docs: |
  *.py
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.snippets: { check_paths: true }
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # griffe cannot see the constructors that modules inherit from mlx.nn.
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            merge_init_into_class: true
            show_bases: false
            show_source: false
nav:
  - index.md
  - Start:
      - tutorial.md
      - concepts.md
      - fast-networks.md
      - caveats.md
  - Networks:
      - attention-and-decoders.md
      - point-transformer.md
      - coordinates-and-relations.md
  - Point clouds:
      - files.md
      - training.md
      - least-squares.md
  - Deploying:
      - quantization.md
      - artifacts.md
      - entropy-coding.md
  - Migrating:
      - pytorch.md
      - migrating/minkowski.md
      - migrating/spconv.md
      - migrating/torchsparse.md
      - migrating/mlx-lattice-0.6.md
      - converting-checkpoints.md
  - Inside:
      - performance.md
      - doctor-and-bench.md
      - architecture.md
      - metal.md
      - emulator.md
  - Reference:
      - commands.md
      - api/core.md
      - api/ops.md
      - api/nn.md
      - api/models.md
      - api/io.md
      - api/segmentation.md
      - api/artifact.md
      - api/convert.md
      - api/compat.md
      - api/least-squares.md
  - Changelog: changelog.md
