train: {_target_: tests.support.planted.Rows, count: 50, noise: 0.0}
val: {_target_: tests.support.planted.Rows, count: 101, seed: 1}
