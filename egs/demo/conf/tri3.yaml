leaves: 400
gaussians: 2000
iterations: 16
growing_iterations: 12
realign_at: [5, 10]
