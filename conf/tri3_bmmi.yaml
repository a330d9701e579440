# Boosted MMI of the SAT GMM. `senone train-gmm-mmi --help` lists the settings.
