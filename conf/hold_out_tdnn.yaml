# Read after conf/hold_out.yaml. This loss is only logged, so little is needed.
cv_percent: 1.5
