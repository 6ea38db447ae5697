_target_: planted.Net
