# For `snakemake --sdm conda`. conda picks a CUDA build of pytorch only where it sees a driver, so
# for GPU runs the workflow sets CONDA_OVERRIDE_CUDA, which stands in for one (docs/gpus.md).
channels:
  - conda-forge
dependencies:
  - python =3.11
  - datasets =5.0.1
  - filelock =4.2.0
  - huggingface_hub =1.32.0
  - jinja2 =3.1.6
  - matplotlib-base =3.11.2
  - numpy =2.4.6
  - pandas =3.0.6
  - platformdirs =4.13.0
  - pooch =1.9.0
  - protobuf >=5,<8 # pyarrow and sentencepiece settle which
  - pyarrow =25.0.0
  - pydantic =2.14.1
  - python-calamine =0.6.1
  - pytorch =2.13.0
  - pyyaml =6.0.3
  - requests =2.34.2
  - safetensors =0.8.0
  - scikit-learn =1.9.1
  - scipy =1.17.1
  - sentencepiece =0.2.1
  - spacy =3.8.11
  - spacy-model-en_core_web_sm =3.8.0
  - tabulate =0.10.0
  - tenacity =9.2.1
  - tokenizers =0.23.1
  - tqdm =4.70.1
  - transformers =5.17.0
  - pip
  - pip: # conda-forge lacks these, or has only older versions
      - deepsig==1.2.8
      - hanta==1.2.1
      - icu4py==1.2.0
      - openai==3.76.1
      - py3langid==0.4.0
