gaussians: 500
iterations: 20
growing_iterations: 15
realign_at: [1, 2, 3, 4, 5, 6, 8, 10, 13, 16]
