# The size of the synthetic corpus; see CorpusSizeConfig in prepare_data.py.
