# Deletes OpenSandbox's leftover records. It talks to Kubernetes alone, so it works while the server is overloaded.
#
#   kubectl apply -f launch/opensandbox-gc.yaml
#
# It deletes finished sandboxes after FINISHED_AFTER_MINUTES and all others after ANY_AFTER_MINUTES, whoever made them.
# Keep ANY_AFTER_MINUTES at or above sandbox.lifetime, or it deletes the sandboxes of running episodes.
apiVersion: v1
kind: ServiceAccount
metadata: {name: sandloop-gc, namespace: opensandbox}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: sandloop-gc, namespace: opensandbox}
rules:
  - apiGroups: [sandbox.opensandbox.io]
    resources: [batchsandboxes]
    verbs: [list, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: sandloop-gc, namespace: opensandbox}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: sandloop-gc}
subjects:
  - {kind: ServiceAccount, name: sandloop-gc, namespace: opensandbox}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: sandloop-gc, namespace: opensandbox}
spec:
  schedule: "*/10 * * * *"
  concurrencyPolicy: Forbid
  successfulJobsHistoryLimit: 1
  failedJobsHistoryLimit: 3
  jobTemplate:
    spec:
      activeDeadlineSeconds: 540
      backoffLimit: 1
      template:
        spec:
          serviceAccountName: sandloop-gc
          restartPolicy: Never
          containers:
            - name: gc
              image: python:3.12-slim
              resources:
                requests: {cpu: 100m, memory: 128Mi}
                limits: {memory: 512Mi}
              securityContext:
                runAsNonRoot: true
                runAsUser: 65534
                readOnlyRootFilesystem: true
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              env:
                - {name: FINISHED_AFTER_MINUTES, value: "30"}
                - {name: ANY_AFTER_MINUTES, value: "120"}
                - {name: API, value: "https://kubernetes.default.svc"}
                - {name: ACCOUNT, value: /var/run/secrets/kubernetes.io/serviceaccount}
              command:
                - python3
                - -uc
                - |
                  import json, os, ssl, sys
                  from concurrent.futures import ThreadPoolExecutor
                  from datetime import datetime, timedelta, timezone
                  from pathlib import Path
                  from urllib.error import HTTPError
                  from urllib.parse import urlencode
                  from urllib.request import Request, urlopen

                  account, now = Path(os.environ["ACCOUNT"]), datetime.now(timezone.utc)
                  namespace = (account / "namespace").read_text().strip()
                  records = f"{os.environ['API']}/apis/sandbox.opensandbox.io/v1alpha1/namespaces/{namespace}/batchsandboxes"
                  headers = {"Authorization": "Bearer " + (account / "token").read_text().strip()}
                  tls = ssl.create_default_context(cafile=account / "ca.crt")

                  def call(method, url):
                      with urlopen(Request(url, method=method, headers=headers), context=tls, timeout=60) as reply:
                          return json.load(reply)

                  def is_due(record):
                      status = record.get("status") or {}
                      # The controller also says Succeed of a sandbox that is running, which has a ready pod.
                      finished = status.get("phase") == "Failed" or (status.get("phase") == "Succeed" and not status.get("ready"))
                      limit = float(os.environ["FINISHED_AFTER_MINUTES" if finished else "ANY_AFTER_MINUTES"])
                      age = now - datetime.fromisoformat(record["metadata"]["creationTimestamp"])
                      return age > timedelta(minutes=limit) and not record["metadata"].get("deletionTimestamp")

                  def delete(name):
                      try:
                          call("DELETE", f"{records}/{name}?propagationPolicy=Background")
                      except OSError as error:
                          if not (isinstance(error, HTTPError) and error.code == 404):
                              print(f"{name}: {error}", file=sys.stderr)
                              return False
                      return True

                  due, listed, query = [], 0, {"limit": 500}
                  while query.get("continue") != "":
                      page = call("GET", f"{records}?{urlencode(query)}")
                      listed += len(page["items"])
                      due += [record["metadata"]["name"] for record in page["items"] if is_due(record)]
                      query["continue"] = page["metadata"].get("continue") or ""
                  with ThreadPoolExecutor(8) as pool:
                      deleted = sum(pool.map(delete, due))
                  print(f"{listed} records, {len(due)} due, {deleted} deleted")
                  sys.exit(deleted < len(due))
