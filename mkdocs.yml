site_name: mfree
theme: readthedocs
nav:
  - Guide: index.md
  - Operators: operators.md
  - Solves: solves.md
  - Spectra: spectra.md
  - Estimates: estimates.md
  - Conventions: conventions.md
  - Moving from SciPy: scipy.md
  - scikit-learn: sklearn.md
  - Clusters: cluster.md
  - GPUs: gpu.md
  - API reference: api.md
  - Methods: methods.md
  - Performance:
      - Method: performance/index.md
      - Every function: performance/sweep.md
      - Products: performance/products.md
      - Solves: performance/solves.md
      - Spectra: performance/spectra.md
      - Estimates: performance/estimates.md
      - Drop-ins: performance/adapters.md
      - Clusters: performance/cluster.md
  - Architecture: architecture.md
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            docstring_options:
              warnings: false
