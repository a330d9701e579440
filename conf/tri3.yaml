kind: sat
leaves: 2500
gaussians: 15000
power: 0.2
