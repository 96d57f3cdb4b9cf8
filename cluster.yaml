# A CPU head and autoscaling GPU workers on AWS. docs/clusters.md says how to launch it,
# and what the two CHANGE-ME values must allow.
cluster_name: reptile
max_workers: 8
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false # stopped nodes would still incur storage charges

auth:
  ssh_user: ubuntu

docker:
  container_name: reptile
  head_image: rayproject/ray:2.61.0-py314-cpu
  worker_image: rayproject/ray:2.61.0-py314-cu128 # the -gpu alias has too old a CUDA
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # the head runs the driver, and no workers
    node_config:
      InstanceType: m7i.xlarge
      # AWS's current image with Docker and NVIDIA's driver. Ray's default is older than g6.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      # Ray's own defaults would open SSH to every address and give workers no S3 access.
      SecurityGroupIds: &security [sg-CHANGE-ME]
      # Needs ec2:RunInstances, ec2:TerminateInstances, ec2:CreateTags and ec2:DescribeInstances.
      IamInstanceProfile: &profile {Name: CHANGE-ME}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g6.xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot} # remove for on-demand instances
      SecurityGroupIds: *security
      IamInstanceProfile: *profile
      BlockDeviceMappings: *disk

# A directory, because a container does not see updates to a single bind-mounted file.
file_mounts:
  /tmp/reptile: dist

# Syncing never deletes a node's earlier wheels, so these install the most recently built one.
setup_commands: []
head_setup_commands:
  - pip install --force-reinstall --no-deps "$(ls -t /tmp/reptile/*.whl | head -n 1)"
  - >-
    pip install "$(ls -t /tmp/reptile/*.whl | head -n 1)[cloud]"
    "ray[default]==2.61.0" "tensorflow==2.22.1"
worker_setup_commands:
  - pip install --force-reinstall --no-deps "$(ls -t /tmp/reptile/*.whl | head -n 1)"
  - >-
    pip install "$(ls -t /tmp/reptile/*.whl | head -n 1)[cloud,gpu]"
    "ray[default]==2.61.0" "tensorflow==2.22.1"

# Each runs in its node's own container. The dashboard is reached only through `ray dashboard`.
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
