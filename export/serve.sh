#!/bin/sh
# Starts TF Serving on localhost for the SavedModels in the directory $1:
#   mmunfold export spectral-x4 --format saved-model -o models/spectral-x4
#   export/serve.sh models
# $2 is the --max-pixels of the exports, if it is not the default.
set -eu
model_directory="$(cd "${1:?usage: serve.sh MODEL_DIRECTORY [MAX_PIXELS]}" && pwd)"
config_path="$(cd "$(dirname "$0")" && pwd)/models.config"
max_pixels="${2:-16777216}"
case "$max_pixels" in
    0* | *[!0-9]*) echo "serve.sh: MAX_PIXELS is $max_pixels, but must be a positive integer" >&2; exit 2 ;;
esac
# Serving's default of 30 s, plus 10 microseconds per pixel. The denoiser took up to 3 on one core.
timeout_ms=$((30000 + max_pixels / 100))
exec docker run --rm -p 127.0.0.1:8500:8500 -p 127.0.0.1:8501:8501 \
    -v "$model_directory:/models:ro" -v "$config_path:/config/models.config:ro" \
    tensorflow/serving:2.22.0 --model_config_file=/config/models.config \
    --rest_api_timeout_in_ms="$timeout_ms"
