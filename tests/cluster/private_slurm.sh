#!/bin/bash
# Runs a one-node Slurm whose files are all in FOLDER, until this script is killed.
#
#   unshare --net --pid --uts --fork --mount-proc --kill-child tests/cluster/private_slurm.sh FOLDER
#
# The namespaces keep its ports from the network, and take its jobs with it when it ends. Clients
# enter them with nsenter, and set SLURM_CONF=FOLDER/slurm.conf. It needs root.
set -euo pipefail

folder=$1
if [[ $$ != 1 ]]; then
    echo "error: start this script in namespaces of its own, as its first lines show." >&2
    exit 2
fi
hostname localhost
ip link set lo up
# Slurm finds no address at all while 127.0.0.1 is the only one.
ip address add 127.0.0.2/8 dev lo
mkdir -p "$folder/state" "$folder/spool"
# Slurm takes any character device for a GPU, and sets the variables that real ones would get.
for index in 0 1 2 3; do mknod "$folder/gpu$index" c 1 3; done
echo "Name=gpu File=$folder/gpu[0-3]" >"$folder/gres.conf"

export SLURM_CONF=$folder/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=private
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$folder/munge.socket,cred_expire=5
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:4
PartitionName=main Nodes=localhost Default=YES State=UP
END

mungekey --create --keyfile="$folder/munge.key"
munged --force --key-file="$folder/munge.key" --socket="$folder/munge.socket" \
    --pid-file="$folder/munge.pid" --log-file="$folder/munge.log" --seed-file="$folder/munge.seed"
slurmctld -D >"$folder/slurmctld.log" 2>&1 &
slurmd -D >"$folder/slurmd.log" 2>&1 &
wait
