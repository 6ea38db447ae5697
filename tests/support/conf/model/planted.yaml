_target_: tests.support.planted.Net
