# Diamonds whose weight, dimensions and price do not go together.
input: ../data/diamonds
features: [carat, depth, table, price, x, y, z]
output:
  path: ../out/odd_diamonds
  extra: [reasons]
