# A Ray cluster on machines that you already have, for `ccl tune --address auto`:
#
#   ray up cluster/ray.yaml
#   ray attach cluster/ray.yaml
#
# Every node needs ccl at the path below, and the same shared folder for --data and --out.
# Ray runs any code sent to its ports, so keep these machines on a private network.
cluster_name: ccl
provider:
  type: local
  head_ip: node0
  worker_ips: [node1]
auth:
  ssh_user: ubuntu
max_workers: 1
setup_commands:
  - grep -q /shared/ccl/.venv ~/.bashrc || echo 'source /shared/ccl/.venv/bin/activate' >> ~/.bashrc
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --include-dashboard=false --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
