train: {_target_: balanced.data.digits.Digits, part: train}
val: {_target_: balanced.data.digits.Digits, part: val}
