# The manual's site, which Zensical builds: `make docs`.
site_name: paddle_ext
site_description: Transformer training on PaddlePaddle in less time and memory
site_dir: build/site

theme:
  font: false # so that a page loads nothing from another host
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Overview: index.md
  - Tutorials:
      - tutorials/quick-start.md
      - tutorials/fine-tuning.md
      - tutorials/writing-an-op.md
  - Guides:
      - guides/installing.md
      - guides/optimizer.md
      - guides/migrating.md
      - guides/checkpoints.md
      - guides/to-static.md
      - guides/recompute.md
      - guides/static-graphs.md
      - guides/several-ranks.md
      - guides/collectives.md
      - guides/sharding.md
      - guides/sharding-a-program.md
      - guides/fleet.md
      - guides/trainers.md
      - guides/gpu.md
      - guides/writing-a-kernel.md
      - guides/custom-ops.md
      - guides/testing-an-op.md
      - guides/translating-an-op.md
  - Reference:
      - reference/api.md
      - reference/commands.md
      - reference/ops.md
      - reference/optimizer.md
      - reference/gradient-reduction.md
      - reference/checkpoints.md
      - reference/fleet.md
      - reference/trainers.md
      - reference/to-static.md
      - reference/norms.md
      - reference/attention.md
      - reference/cross-entropy.md
      - reference/fusions.md
      - reference/recompute.md
      - reference/parallelize.md
      - reference/sharding.md
      - reference/sharded-parameters.md
      - reference/collectives.md
      - reference/formulas.md
      - reference/op-spec.md
      - reference/packages.md
      - reference/build.md
      - reference/gpu.md
      - reference/performance.md
      - reference/patches.md
  - Internals:
      - internals/architecture.md
      - internals/adding-an-op.md
      - internals/adding-an-optimizer.md
      - internals/adding-a-fusion.md
      - internals/adding-a-sharding-rule.md
      - internals/kernels.md
      - internals/paddle.md
      - internals/development.md
  - glossary.md
