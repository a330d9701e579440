leaves: 1800
gaussians: 9000
