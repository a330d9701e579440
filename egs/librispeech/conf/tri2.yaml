splice: 3
