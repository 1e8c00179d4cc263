{% set api = (origin ~ "/api/v1/benchmarks/" ~ benchmark.name) | shell_quote %}
curl -sS --fail -H "Authorization: Bearer $MOTIONBOARD_TOKEN" -o inputs.npz \
  {{ api }}/inputs &&
python3 -c '
import numpy as np
inputs = np.load("inputs.npz")
last = {key: inputs[key][..., -1:, :, :] for key in inputs if "." not in key}
np.savez("predictions.npz", **{s: np.repeat(last[s], {{ benchmark.protocol.future }}, axis=-3) for s in last})
' &&
curl -sS --fail-with-body -H "Authorization: Bearer $MOTIONBOARD_TOKEN" \
  -F method="Standing still" -F private=true -F files=@predictions.npz \
  {{ api }}/submissions
