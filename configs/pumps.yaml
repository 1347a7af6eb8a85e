# Watch a simulated fleet of pumps. docs/monitoring.md goes through it night by night.
input: ../data/pumps
features: [vibration, temperature, pressure]
context: [load]
group_by: [pump]
time: {column: time, event_gap: 30min}
train:
  window: {partition: date, last: 7, skip: 1}
outliers: {alpha: 0.001}
alerts: {event_rows: 10}
output: {path: ../out/pumps, rescore: new, extra: [reasons]}
