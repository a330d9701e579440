kind: mono
gaussians: 1000
iterations: 40
growing_iterations: 30
realign_at: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 18, 20, 23, 26, 29, 32, 35, 38]
