# An Indexed Job in which two pods train and the third lends its cores.
#
#   python3 -c 'import secrets; print(secrets.token_hex())' |
#       kubectl create secret generic points --from-file=token=/dev/stdin
#   kubectl apply -f kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: points
spec:
  # Headless, so that each pod gets the name points-<index>.points.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: points
---
apiVersion: batch/v1
kind: Job
metadata:
  name: points
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  backoffLimit: 0
  template:
    spec:
      subdomain: points
      restartPolicy: Never
      containers:
        - name: points
          # An image with Potluck and torch, and this directory at /app.
          image: YOUR_IMAGE
          workingDir: /app
          command: [potluck, launch, --train-hosts, "2", --lend, "data:build", --nproc-per-node, "2"]
          args: [train.py, --epochs, "3"]
          env:
            # The same as completions, which Kubernetes does not tell a pod.
            - name: POTLUCK_NUM_HOSTS
              value: "3"
            - name: POTLUCK_TOKEN
              valueFrom:
                secretKeyRef:
                  name: points
                  key: token
