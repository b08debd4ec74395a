# The flags of sluice.service, which reads this from /etc/sluice/sluice.yaml. `sluice serve --help` lists them all.
model-path: HuggingFaceTB/SmolLM2-135M-Instruct
tp-size: 1
# Set api-key before opening the server to other hosts with 0.0.0.0.
host: 127.0.0.1
port: 30000
enable-metrics: true
