# The textbook's answer: a sample covariance and the chi-square law, whatever the data is like.
input: ../data/diamonds
features: [carat, depth, price]
model:
  estimator: sample
outliers:
  alpha: 0.01
  p_values: chi2
output: ../out/diamonds
