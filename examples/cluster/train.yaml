# Trains on two pods with four GPUs each:   kubectl apply -f train.yaml
# Give `image` your own, with torch, abreast and train.py in its working directory.
# Pods share no home folder, so give them a secret first:
#   kubectl create secret generic train --from-literal=secret=$(openssl rand -hex 32)

# Gives pod 0 the name train-0.train, at which the others find it.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: train
          image: my-training-image
          command:
            - torchrun
            - --nnodes=2
            - --node-rank=$(NODE_RANK)
            - --nproc-per-node=4
            - --master-addr=train-0.train
            - --master-port=29500
            - --no-python
            - abreast
            - run
            - train.py
          env:
            - name: ABREAST_SECRET
              valueFrom:
                secretKeyRef:
                  name: train
                  key: secret
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 4
          volumeMounts:
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        # A container's own 64 MB is too little for NCCL and for DataLoader processes.
        - name: shared-memory
          emptyDir:
            medium: Memory
