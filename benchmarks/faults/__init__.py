"""Fault injection against real servers on loopback.

Each scenario returns its figures. Linux only.

python -m benchmarks.faults SCENARIO BUNDLE [--images FOLDER]

These are from two cores of an AMD EPYC, which the callers share, with every reply checked. The
first three send the flower JPEGs to a protopnet on ResNet-18, and the others use the fashion demo.

- overload: 512 callers for 30 s, each with a 2 s deadline and a 1 s pause after a failure. The
  normal rate is 44 a second. The median refusal takes 7 ms, and the next request takes 48 ms,
  against 26 when idle. The lost throughput is mostly gRPC's own work, in the client and the server,
  on about 460 refusals a second, so slower cores keep less.
- reloads: 200 new versions and 50 broken ones, under 8 callers. All 6,137 calls are answered
  correctly. Memory goes from 297 MB to 272, with a peak of 534.
- sigterm: 10 shutdowns under 64 callers. All 1,282 accepted calls are answered, 651 of them after
  the signal.
- rolling-restart: 3 replicas behind nginx, each restarted 5 times. All 31,785 calls are answered
  correctly.
- mixed: 100,000 good, malformed, oversized, cancelled and expired calls. All 60,071 good ones are
  answered correctly. Memory goes from 139 MB to 143.
"""
