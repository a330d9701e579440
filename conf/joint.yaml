# Read after conf/mmi.yaml. `senone train-joint --help` lists the settings.
