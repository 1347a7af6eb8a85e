# All thirty measurements under one pooled covariance, judged on rows kept out of the fit.
input: ../data/breast_cancer
features: ["mean_*", "*_error", "worst_*"]
model:
  estimator: sample
classify:
  label: diagnosis
  method: mahalanobis
  priors: equal
  holdout: 0.25
output: ../out/cancer_holdout
