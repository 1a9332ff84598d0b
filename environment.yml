# pyproject.toml lists the dependencies. This file adds the versions verified on the H100.
name: gemm-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - cxx-compiler
  - pip:
      - -e .[lab,models,ray,dev]
      - torch==2.11.0
      - triton==3.6.0
      - cupy-cuda13x==14.2.0
      - nvidia-cuda-crt==13.0.88
      - transformers==5.17.0
