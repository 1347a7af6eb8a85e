# Diamonds whose weight, depth and price do not go together.
input: ../data/diamonds
features: [carat, depth, price]
outliers:
  alpha: 0.01
output: ../out/diamonds
