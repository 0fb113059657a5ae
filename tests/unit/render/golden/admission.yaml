# Rendered by a2a-callback-guard. Change the policy, not this file.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: callback-guard.agents.pods
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - v1
      resources:
      - pods
      operations:
      - CREATE
  variables:
  - name: containers
    expression: object.spec.?initContainers.orValue([]).filter(c, !(c.name in ["callback-guard-firewall", "callback-guard-gate"]))
      + object.spec.containers
  - name: images
    expression: object.spec.?initContainers.orValue([]).map(c, c.?image.orValue('')) + object.spec.?containers.orValue([]).map(c,
      c.?image.orValue('')) + object.spec.?ephemeralContainers.orValue([]).map(c, c.?image.orValue('')) + object.spec.?volumes.orValue([]).map(v,
      v.?image.?reference.orValue(''))
  - name: refusals
    expression: '[object.?spec.?hostNetwork.orValue(false) in [false] ? '''' : "remove hostNetwork", object.?spec.?hostPID.orValue(false)
      in [false] ? '''' : "remove hostPID", object.?spec.?hostIPC.orValue(false) in [false] ? '''' : "remove hostIPC", object.spec.?volumes.orValue([]).all(v,
      has(v.configMap) || has(v.csi) || has(v.downwardAPI) || has(v.emptyDir) || has(v.ephemeral) || has(v.image) || has(v.persistentVolumeClaim)
      || has(v.projected) || has(v.secret)) ? '''' : "use no hostPath or other node-level volume; these are allowed: configMap,
      csi, downwardAPI, emptyDir, ephemeral, image, persistentVolumeClaim, projected, secret", object.?spec.?securityContext.?sysctls.orValue([]).all(x,
      x.?name.orValue("kernel.shm_rmid_forced") in ["kernel.shm_rmid_forced", "net.ipv4.ip_local_port_range", "net.ipv4.ip_local_reserved_ports",
      "net.ipv4.ip_unprivileged_port_start", "net.ipv4.ping_group_range", "net.ipv4.tcp_fin_timeout", "net.ipv4.tcp_keepalive_intvl",
      "net.ipv4.tcp_keepalive_probes", "net.ipv4.tcp_keepalive_time", "net.ipv4.tcp_rmem", "net.ipv4.tcp_syncookies", "net.ipv4.tcp_wmem"])
      ? '''' : "remove the sysctls that Pod Security does not list as safe", object.metadata.?annotations.orValue({}).all(k,
      !k.startsWith(''container.apparmor.security.beta.'') || object.metadata.annotations[k].matches(''^(runtime/default|localhost/.*|)$''))
      ? '''' : "remove the unconfined AppArmor annotation", object.?spec.?securityContext.?runAsNonRoot.orValue(true) in [true]
      ? '''' : "remove runAsNonRoot: false from the pod, or deploy the guard with allow_root: true", object.?spec.?securityContext.?runAsUser.orValue(1)
      != 0 ? '''' : "replace runAsUser: 0 by another user, or deploy the guard with allow_root: true", object.?spec.?securityContext.?seccompProfile.?type.orValue("RuntimeDefault")
      in ["RuntimeDefault", "Localhost"] && object.?spec.?securityContext.?appArmorProfile.?type.orValue("RuntimeDefault")
      in ["RuntimeDefault", "Localhost"] ? '''' : "remove the Unconfined seccompProfile or appArmorProfile", object.?spec.?securityContext.?seLinuxOptions.?type.orValue("")
      in ["", "container_t", "container_init_t", "container_kvm_t", "container_engine_t"] && object.?spec.?securityContext.?seLinuxOptions.?user.orValue("")
      in [""] && object.?spec.?securityContext.?seLinuxOptions.?role.orValue("") in [""] ? '''' : "remove the custom SELinux
      type, user or role", object.?spec.?securityContext.?windowsOptions.?hostProcess.orValue(false) in [false] ? '''' : "remove
      hostProcess", object.?spec.?os.?name.orValue("linux") in ["linux"] ? '''' : "run on Linux, as the guard''s container
      does", object.?spec.?containers.orValue([]).all(x, x.?name.orValue("") != "callback-guard-firewall") ? '''' : "rename
      the container callback-guard-firewall", object.?spec.?containers.orValue([]).all(x, x.?name.orValue("") != "callback-guard-gate")
      ? '''' : "rename the container callback-guard-gate", object.spec.?volumes.orValue([]).all(v, v.name != ''callback-guard''
      || v.?configMap.?name.orValue('''') == ''callback-guard'' && !has(v.configMap.items)) ? '''' : "the volume callback-guard
      is the guard''s ConfigMap, and must not be altered", !(''callback-guard/predates-the-guard'' in object.metadata.?labels.orValue({}))
      ? '''' : "remove the label callback-guard/predates-the-guard: it is for pods that ran before the guard came", object.?spec.?runtimeClassName.orValue("")
      .matches("gvisor|runsc") == false ? '''' : "the firewall does not load under gVisor: remove runtimeClassName, or deploy
      the guard with firewall: false", variables.images.map(i, i.lowerAscii().find("^((\\[[^/]*\\]|(0x[0-9a-f]*|[0-9]+)(\\.(0x[0-9a-f]*|[0-9]+))+\\.?|metadata\\.google\\.internal\\.?)(:[0-9]*)?|((0x[0-9a-f]*|[0-9]+)|localhost\\.?):[0-9]*)/").replace(''/'',
      '''')).all(r, r in [""] || r.matches("^(0|[1-9][0-9]{0,2})(\\.(0|[1-9][0-9]{0,2})){3}(:[0-9]*)?$") && [r.split('':'')[0].split(''.'').map(o,
      int(o))].all(o, o.max() < 256 && [((o[0] * 256 + o[1]) * 256 + o[2]) * 256 + o[3]].all(n, ![[0, 16777215], [167772160,
      184549375], [578215936, 578220031], [600310018, 600310018], [1681915904, 1686110207], [2130706432, 2147483647], [2702835712,
      2702901247], [2822734096, 2822734096], [2851995648, 2852061183], [2886729728, 2887778303], [3221225472, 3221225727],
      [3221225984, 3221226239], [3223307264, 3223307519], [3224682752, 3224683007], [3227017984, 3227018239], [3232235520,
      3232301055], [3232706560, 3232706815], [3323068416, 3323199487], [3325256704, 3325256959], [3405803776, 3405804031],
      [3758096384, 4294967295]].exists(run, run[0] <= n && n <= run[1])))) ? '''' : "pull from no registry at a forbidden
      address: the node would dial it from outside the firewall. If it is a registry of yours, list it under the guard''s
      image_registries", variables.containers.all(c, c.?securityContext.?privileged.orValue(false) in [false] && c.?securityContext.?allowPrivilegeEscalation.orValue(false)
      in [false]) ? '''' : "remove privileged and allowPrivilegeEscalation: true", variables.containers.all(c, c.?securityContext.?capabilities.?add.orValue([]).all(x,
      x in ["NET_BIND_SERVICE"])) ? '''' : "of the capabilities, add none but NET_BIND_SERVICE", variables.containers.all(c,
      c.?securityContext.?procMount.orValue("Default") in ["Default"]) ? '''' : "remove procMount", variables.containers.all(c,
      c.?ports.orValue([]).all(x, x.?hostPort.orValue(0) in [0])) ? '''' : "remove hostPort", variables.containers.all(c,
      c.?livenessProbe.?httpGet.?host.orValue("") in [""] && c.?livenessProbe.?tcpSocket.?host.orValue("") in [""] && c.?readinessProbe.?httpGet.?host.orValue("")
      in [""] && c.?readinessProbe.?tcpSocket.?host.orValue("") in [""] && c.?startupProbe.?httpGet.?host.orValue("") in [""]
      && c.?startupProbe.?tcpSocket.?host.orValue("") in [""] && c.?lifecycle.?postStart.?httpGet.?host.orValue("") in [""]
      && c.?lifecycle.?postStart.?tcpSocket.?host.orValue("") in [""] && c.?lifecycle.?preStop.?httpGet.?host.orValue("")
      in [""] && c.?lifecycle.?preStop.?tcpSocket.?host.orValue("") in [""]) ? '''' : "remove host from probes and lifecycle
      hooks: the kubelet would dial it from outside the firewall", variables.containers.all(c, c.?securityContext.?runAsUser.orValue(1)
      != 0) ? '''' : "replace runAsUser: 0 by another user, or deploy the guard with allow_root: true", variables.containers.all(c,
      c.?securityContext.?seccompProfile.?type.orValue("RuntimeDefault") in ["RuntimeDefault", "Localhost"] && c.?securityContext.?appArmorProfile.?type.orValue("RuntimeDefault")
      in ["RuntimeDefault", "Localhost"]) ? '''' : "remove the Unconfined seccompProfile or appArmorProfile", variables.containers.all(c,
      c.?securityContext.?seLinuxOptions.?type.orValue("") in ["", "container_t", "container_init_t", "container_kvm_t", "container_engine_t"]
      && c.?securityContext.?seLinuxOptions.?user.orValue("") in [""] && c.?securityContext.?seLinuxOptions.?role.orValue("")
      in [""]) ? '''' : "remove the custom SELinux type, user or role", variables.containers.all(c, c.?securityContext.?windowsOptions.?hostProcess.orValue(false)
      in [false]) ? '''' : "remove hostProcess", variables.containers.all(c, c.?volumeMounts.orValue([]).all(m, !m.mountPath.contains(''netpolicy'')
      || m.name == ''callback-guard'' && m.mountPath == ''/etc/netpolicy'' && !has(m.subPath) && !has(m.subPathExpr) || !m.mountPath.matches("(^(\\.?/)*etc/(\\.?/)*|(^|/)\\.\\./(.*/)?)netpolicy(/|$)"))
      && c.?terminationMessagePath.orValue("") .matches("(^(\\.?/)*etc/(\\.?/)*|(^|/)\\.\\./(.*/)?)netpolicy(/|$)") == false
      && c.?volumeDevices.orValue([]).all(x, x.?devicePath.orValue("") .matches("(^(\\.?/)*etc/(\\.?/)*|(^|/)\\.\\./(.*/)?)netpolicy(/|$)")
      == false)) ? '''' : "mount nothing at or under /etc/netpolicy: the guard''s policy is there"].filter(reason, reason
      != '''').join(''; '')'
  validations:
  - expression: variables.refusals == '' && object.spec.?initContainers[?0].?name.orValue('') in ["callback-guard-firewall"]
      && size(object.spec.?initContainers.orValue([]).filter(c, c.name in ["callback-guard-firewall", "callback-guard-gate"]))
      == 1
    message: 'the first init container must be callback-guard-firewall, and no webhook may put another before it: pass the
      manifest through `netpolicy inject`, or use EgressGuard.protect()'
    messageExpression: variables.refusals
  - expression: object.spec.initContainers[0].image in ["registry.example/guard:1"]
    message: 'callback-guard-firewall must run the guard''s current image, or one that it has kept: pass the manifest through
      `netpolicy inject`, or use EgressGuard.protect()'
    messageExpression: '''callback-guard-firewall must run the image of the guard, or one that it has kept, and has '' + object.spec.initContainers[0].image
      + ''. If a webhook made that of it, set the image of the guard to it. Otherwise pass the manifest through `netpolicy
      inject`, or use EgressGuard.protect()'''
  - expression: object.spec.?initContainers[?0].?name.orValue('') != 'callback-guard-firewall' || object.spec.initContainers[0].?command.orValue([])
      == ["/bin/sh", "-c", "/usr/sbin/nft -f /etc/netpolicy/firewall.nft && sha256sum < /etc/netpolicy/firewall.nft > /dev/termination-log"]
      && !has(object.spec.initContainers[0].args) && !has(object.spec.initContainers[0].envFrom) && !has(object.spec.initContainers[0].lifecycle)
      && !has(object.spec.initContainers[0].ports) && !has(object.spec.initContainers[0].restartPolicy) && !has(object.spec.initContainers[0].volumeDevices)
      && object.spec.initContainers[0].terminationMessagePath == '/dev/termination-log' && object.spec.initContainers[0].?securityContext.?capabilities.?add.orValue([])
      == ["NET_ADMIN"] && !object.spec.initContainers[0].securityContext.?privileged.orValue(false) && !has(object.spec.initContainers[0].securityContext.appArmorProfile)
      && !has(object.spec.initContainers[0].securityContext.procMount) && !has(object.spec.initContainers[0].securityContext.seLinuxOptions)
      && object.spec.initContainers[0].securityContext.?seccompProfile.?type.orValue('') == 'RuntimeDefault'
    message: callback-guard-firewall must not be altered in its command, securityContext or terminationMessagePath, nor given
      args, envFrom, lifecycle, ports, restartPolicy, volumeDevices. If a webhook does that, have it pass over this container
  - expression: object.spec.?initContainers[?0].?name.orValue('') != 'callback-guard-firewall' || object.spec.dnsPolicy ==
      'None' && object.spec.dnsConfig.nameservers == ["34.118.224.53", "fd00:96::53"] && !has(object.spec.dnsConfig.searches)
    message: 'set dnsPolicy: None and dnsConfig.nameservers: [34.118.224.53, fd00:96::53], with no searches, or pass the manifest
      through `netpolicy inject`, or use EgressGuard.protect()'
  - expression: size(object.spec.initContainers[0].?env.orValue([]).filter(e, !e.name.matches("^((NETPOLICY|KUBERNETES|AWS|AZURE|GOOGLE|GCE|CLOUDSDK|OTEL|DD|NEW_RELIC|ELASTIC_APM|VAULT)_[A-Z0-9_]+|(HTTPS?|FTP|ALL|NO)_PROXY|(https?|ftp|all|no)_proxy|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|NODE_EXTRA_CA_CERTS|GIT_SSL_CAINFO|PIP_CERT|TZ|JAVA_TOOL_OPTIONS|NODE_OPTIONS|PYTHONPATH|(POD|NODE|CLUSTER)_(NAME|NAMESPACE|IP))$")).map(e,
      e.name)) == 0
    message: 'callback-guard-firewall must not be altered: these variables could change what it runs. If a webhook does that,
      have it pass over this container'
    messageExpression: '''callback-guard-firewall must not be altered: these variables could change what it runs: '' + object.spec.initContainers[0].?env.orValue([]).filter(e,
      !e.name.matches("^((NETPOLICY|KUBERNETES|AWS|AZURE|GOOGLE|GCE|CLOUDSDK|OTEL|DD|NEW_RELIC|ELASTIC_APM|VAULT)_[A-Z0-9_]+|(HTTPS?|FTP|ALL|NO)_PROXY|(https?|ftp|all|no)_proxy|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|NODE_EXTRA_CA_CERTS|GIT_SSL_CAINFO|PIP_CERT|TZ|JAVA_TOOL_OPTIONS|NODE_OPTIONS|PYTHONPATH|(POD|NODE|CLUSTER)_(NAME|NAMESPACE|IP))$")).map(e,
      e.name).join('', '') + ''. If a webhook does that, have it pass over this container'''
  - expression: size(object.spec.initContainers[0].?volumeMounts.orValue([]).filter(m, !(m.name == 'callback-guard' && m.mountPath
      == '/etc/netpolicy' && !has(m.subPath) && !has(m.subPathExpr) || m.mountPath.matches("^/((var/)?run/secrets|opt|mnt|etc/(ssl/certs|pki|localtime|timezone)|usr/(local/)?share/(ca-certificates|zoneinfo)|(etc/)?([a-z0-9]+-)*(ca|certs?|certificates|tls|trust)(-[a-z0-9]+)*)(/[A-Za-z0-9_][A-Za-z0-9_.-]*)*/?$")
      && object.spec.?volumes.orValue([]).exists(v, v.name == m.name && (has(v.projected) || has(v.configMap) || has(v.secret)
      || has(v.downwardAPI))))).map(m, m.mountPath)) == 0
    message: 'callback-guard-firewall must not be altered: these mounts could change what it runs. If a webhook does that,
      have it pass over this container'
    messageExpression: '''callback-guard-firewall must not be altered: these mounts could change what it runs: '' + object.spec.initContainers[0].?volumeMounts.orValue([]).filter(m,
      !(m.name == ''callback-guard'' && m.mountPath == ''/etc/netpolicy'' && !has(m.subPath) && !has(m.subPathExpr) || m.mountPath.matches("^/((var/)?run/secrets|opt|mnt|etc/(ssl/certs|pki|localtime|timezone)|usr/(local/)?share/(ca-certificates|zoneinfo)|(etc/)?([a-z0-9]+-)*(ca|certs?|certificates|tls|trust)(-[a-z0-9]+)*)(/[A-Za-z0-9_][A-Za-z0-9_.-]*)*/?$")
      && object.spec.?volumes.orValue([]).exists(v, v.name == m.name && (has(v.projected) || has(v.configMap) || has(v.secret)
      || has(v.downwardAPI))))).map(m, m.mountPath).join('', '') + ''. If a webhook does that, have it pass over this container'''
  - expression: variables.containers.all(c, !c.?securityContext.?allowPrivilegeEscalation.orValue(true))
    message: 'set allowPrivilegeEscalation: false on every container, or pass the manifest through `netpolicy inject`, or
      use EgressGuard.protect()'
  - expression: variables.containers.all(c, 'ALL' in c.?securityContext.?capabilities.?drop.orValue([]) || ["ALL"].all(each,
      each in c.?securityContext.?capabilities.?drop.orValue([])))
    message: 'set capabilities.drop: [ALL] on every container, or pass the manifest through `netpolicy inject`, or use EgressGuard.protect()'
  - expression: variables.containers.all(c, c.?securityContext.?runAsNonRoot.orValue(object.spec.?securityContext.?runAsNonRoot.orValue(false)))
    message: 'set runAsNonRoot: true on the pod or on every container, or pass the manifest through `netpolicy inject`, or
      use EgressGuard.protect()'
  - expression: variables.containers.all(c, c.?securityContext.?seccompProfile.?type.orValue(object.spec.?securityContext.?seccompProfile.?type.orValue(''))
      in ["RuntimeDefault", "Localhost"])
    message: 'set seccompProfile.type: RuntimeDefault on the pod or on every container, or pass the manifest through `netpolicy
      inject`, or use EgressGuard.protect()'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: callback-guard.agents.pods
spec:
  policyName: callback-guard.agents.pods
  matchResources:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: agents
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: callback-guard.agents.pod-changes
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - v1
      resources:
      - pods
      operations:
      - UPDATE
    - apiGroups:
      - ''
      apiVersions:
      - v1
      resources:
      - pods/ephemeralcontainers
      operations:
      - UPDATE
    - apiGroups:
      - ''
      apiVersions:
      - v1
      resources:
      - pods/status
      operations:
      - UPDATE
  variables:
  - name: containers
    expression: object.spec.?ephemeralContainers.orValue([]).filter(c, !oldObject.spec.?ephemeralContainers.orValue([]).exists(old,
      old.name == c.name) && !(c.name.startsWith('callback-guard-reader-') && object.spec.?initContainers[?0].?name.orValue('')
      == 'callback-guard-firewall' && c.image == object.spec.initContainers[0].image && c.?command.orValue([]) == ["python3",
      "-I", "-S", "/etc/netpolicy/log_firewall.py"] && !has(c.args) && !has(c.env) && !has(c.envFrom) && !has(c.targetContainerName)
      && !has(c.volumeDevices) && !has(c.workingDir) && c.terminationMessagePath == '/dev/termination-log' && c.?volumeMounts.orValue([]).all(m,
      m.name == 'callback-guard' && m.mountPath == '/etc/netpolicy' && !has(m.subPath) && !has(m.subPathExpr) && !has(m.mountPropagation))
      && c.?securityContext.?capabilities.?add.orValue([]) == ['NET_ADMIN'] && c.securityContext.capabilities.?drop.orValue([])
      == ['ALL'] && !c.securityContext.?privileged.orValue(false) && !has(c.securityContext.appArmorProfile) && !has(c.securityContext.procMount)
      && !has(c.securityContext.seLinuxOptions) && !has(c.securityContext.windowsOptions) && c.securityContext.?seccompProfile.?type.orValue('')
      == 'RuntimeDefault'))
  - name: earlier
    expression: oldObject.spec.?initContainers.orValue([]).map(c, c.?image.orValue('')) + oldObject.spec.?containers.orValue([]).map(c,
      c.?image.orValue('')) + oldObject.spec.?ephemeralContainers.orValue([]).map(c, c.?image.orValue('')) + oldObject.spec.?volumes.orValue([]).map(v,
      v.?image.?reference.orValue(''))
  - name: images
    expression: (object.spec.?initContainers.orValue([]).map(c, c.?image.orValue('')) + object.spec.?containers.orValue([]).map(c,
      c.?image.orValue('')) + object.spec.?ephemeralContainers.orValue([]).map(c, c.?image.orValue('')) + object.spec.?volumes.orValue([]).map(v,
      v.?image.?reference.orValue(''))).filter(i, !(i in variables.earlier))
  validations:
  - expression: '!(object.spec.?initContainers[?0].?name.orValue('''') in ["callback-guard-firewall", "callback-guard-gate"])
      || object.spec.initContainers[0].image == oldObject.spec.initContainers[0].image'
    message: 'the image of the guard''s container cannot change in a running pod: replace the pod'
  - expression: variables.containers.size() == 0 || object.spec.?initContainers[?0].?name.orValue('') in ["callback-guard-firewall",
      "callback-guard-gate"] && oldObject.?status.?initContainerStatuses.orValue([]).exists(s, s.name == object.spec.?initContainers[?0].?name.orValue('')
      && s.?state.?terminated.?exitCode.orValue(1) == 0)
    message: 'an ephemeral container would run unguarded: wait until the guard''s container has finished, or replace the pod
      if it is older than the guard'
  - expression: variables.images.map(i, i.lowerAscii().find("^((\\[[^/]*\\]|(0x[0-9a-f]*|[0-9]+)(\\.(0x[0-9a-f]*|[0-9]+))+\\.?|metadata\\.google\\.internal\\.?)(:[0-9]*)?|((0x[0-9a-f]*|[0-9]+)|localhost\\.?):[0-9]*)/").replace('/',
      '')).all(r, r in [""] || r.matches("^(0|[1-9][0-9]{0,2})(\\.(0|[1-9][0-9]{0,2})){3}(:[0-9]*)?$") && [r.split(':')[0].split('.').map(o,
      int(o))].all(o, o.max() < 256 && [((o[0] * 256 + o[1]) * 256 + o[2]) * 256 + o[3]].all(n, ![[0, 16777215], [167772160,
      184549375], [578215936, 578220031], [600310018, 600310018], [1681915904, 1686110207], [2130706432, 2147483647], [2702835712,
      2702901247], [2822734096, 2822734096], [2851995648, 2852061183], [2886729728, 2887778303], [3221225472, 3221225727],
      [3221225984, 3221226239], [3223307264, 3223307519], [3224682752, 3224683007], [3227017984, 3227018239], [3232235520,
      3232301055], [3232706560, 3232706815], [3323068416, 3323199487], [3325256704, 3325256959], [3405803776, 3405804031],
      [3758096384, 4294967295]].exists(run, run[0] <= n && n <= run[1]))))
    message: 'pull from no registry at a forbidden address: the node would dial it from outside the firewall. If it is a registry
      of yours, list it under the guard''s image_registries'
  - expression: variables.containers.all(c, c.?securityContext.?privileged.orValue(false) in [false] && c.?securityContext.?allowPrivilegeEscalation.orValue(false)
      in [false])
    message: 'remove privileged and allowPrivilegeEscalation: true'
  - expression: variables.containers.all(c, c.?securityContext.?capabilities.?add.orValue([]).all(x, x in ["NET_BIND_SERVICE"]))
    message: of the capabilities, add none but NET_BIND_SERVICE
  - expression: variables.containers.all(c, c.?securityContext.?procMount.orValue("Default") in ["Default"])
    message: remove procMount
  - expression: variables.containers.all(c, c.?ports.orValue([]).all(x, x.?hostPort.orValue(0) in [0]))
    message: remove hostPort
  - expression: variables.containers.all(c, c.?livenessProbe.?httpGet.?host.orValue("") in [""] && c.?livenessProbe.?tcpSocket.?host.orValue("")
      in [""] && c.?readinessProbe.?httpGet.?host.orValue("") in [""] && c.?readinessProbe.?tcpSocket.?host.orValue("") in
      [""] && c.?startupProbe.?httpGet.?host.orValue("") in [""] && c.?startupProbe.?tcpSocket.?host.orValue("") in [""] &&
      c.?lifecycle.?postStart.?httpGet.?host.orValue("") in [""] && c.?lifecycle.?postStart.?tcpSocket.?host.orValue("") in
      [""] && c.?lifecycle.?preStop.?httpGet.?host.orValue("") in [""] && c.?lifecycle.?preStop.?tcpSocket.?host.orValue("")
      in [""])
    message: 'remove host from probes and lifecycle hooks: the kubelet would dial it from outside the firewall'
  - expression: variables.containers.all(c, c.?securityContext.?runAsUser.orValue(1) != 0)
    message: 'replace runAsUser: 0 by another user, or deploy the guard with allow_root: true'
  - expression: variables.containers.all(c, c.?securityContext.?seccompProfile.?type.orValue("RuntimeDefault") in ["RuntimeDefault",
      "Localhost"] && c.?securityContext.?appArmorProfile.?type.orValue("RuntimeDefault") in ["RuntimeDefault", "Localhost"])
    message: remove the Unconfined seccompProfile or appArmorProfile
  - expression: variables.containers.all(c, c.?securityContext.?seLinuxOptions.?type.orValue("") in ["", "container_t", "container_init_t",
      "container_kvm_t", "container_engine_t"] && c.?securityContext.?seLinuxOptions.?user.orValue("") in [""] && c.?securityContext.?seLinuxOptions.?role.orValue("")
      in [""])
    message: remove the custom SELinux type, user or role
  - expression: variables.containers.all(c, c.?securityContext.?windowsOptions.?hostProcess.orValue(false) in [false])
    message: remove hostProcess
  - expression: variables.containers.all(c, c.?volumeMounts.orValue([]).all(m, !m.mountPath.contains('netpolicy') || m.name
      == 'callback-guard' && m.mountPath == '/etc/netpolicy' && !has(m.subPath) && !has(m.subPathExpr) || !m.mountPath.matches("(^(\\.?/)*etc/(\\.?/)*|(^|/)\\.\\./(.*/)?)netpolicy(/|$)"))
      && c.?terminationMessagePath.orValue("") .matches("(^(\\.?/)*etc/(\\.?/)*|(^|/)\\.\\./(.*/)?)netpolicy(/|$)") == false
      && c.?volumeDevices.orValue([]).all(x, x.?devicePath.orValue("") .matches("(^(\\.?/)*etc/(\\.?/)*|(^|/)\\.\\./(.*/)?)netpolicy(/|$)")
      == false))
    message: 'mount nothing at or under /etc/netpolicy: the guard''s policy is there'
  - expression: variables.containers.all(c, !c.?securityContext.?allowPrivilegeEscalation.orValue(true))
    message: 'set allowPrivilegeEscalation: false on every container'
  - expression: variables.containers.all(c, 'ALL' in c.?securityContext.?capabilities.?drop.orValue([]) || ["ALL"].all(each,
      each in c.?securityContext.?capabilities.?drop.orValue([])))
    message: 'set capabilities.drop: [ALL] on every container'
  - expression: variables.containers.all(c, c.?securityContext.?runAsNonRoot.orValue(object.spec.?securityContext.?runAsNonRoot.orValue(false)))
    message: 'set runAsNonRoot: true on the pod or on every container'
  - expression: variables.containers.all(c, c.?securityContext.?seccompProfile.?type.orValue(object.spec.?securityContext.?seccompProfile.?type.orValue(''))
      in ["RuntimeDefault", "Localhost"])
    message: 'set seccompProfile.type: RuntimeDefault on the pod or on every container'
  - expression: '!(''callback-guard/predates-the-guard'' in object.metadata.?labels.orValue({})) || ''callback-guard/predates-the-guard''
      in oldObject.metadata.?labels.orValue({}) || !(object.spec.?initContainers[?0].?name.orValue('''') in ["callback-guard-firewall",
      "callback-guard-gate"]) && authorizer.group(''admissionregistration.k8s.io'').resource(''validatingadmissionpolicybindings'').check(''delete'').allowed()'
    message: 'remove the label callback-guard/predates-the-guard: it is for pods that ran before the guard came'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: callback-guard.agents.pod-changes
spec:
  policyName: callback-guard.agents.pod-changes
  matchResources:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: agents
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: callback-guard.agents.settings
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - networking.k8s.io
      apiVersions:
      - v1
      resources:
      - networkpolicies
      operations:
      - CREATE
      - UPDATE
      - DELETE
    - apiGroups:
      - ''
      apiVersions:
      - v1
      resources:
      - configmaps
      operations:
      - CREATE
      - UPDATE
      - DELETE
    - apiGroups:
      - ''
      apiVersions:
      - v1
      resources:
      - bindings
      operations:
      - CREATE
    - apiGroups:
      - ''
      apiVersions:
      - v1
      resources:
      - pods/binding
      operations:
      - CREATE
    - apiGroups:
      - ''
      apiVersions:
      - v1
      resources:
      - pods/exec
      operations:
      - CONNECT
    - apiGroups:
      - ''
      apiVersions:
      - v1
      resources:
      - pods/attach
      operations:
      - CONNECT
  variables:
  - name: name
    expression: 'request.kind.kind == ''Binding'' || request.operation == ''CONNECT'' ? '''' : object == null ? oldObject.metadata.name
      : object.metadata.?name.orValue('''')'
  validations:
  - expression: '!(variables.name in ["callback-guard", "callback-guard-no-egress"]) || authorizer.group(''admissionregistration.k8s.io'').resource(''validatingadmissionpolicybindings'').check(''delete'').allowed()'
    message: 'this object belongs to the guard: change the policy and run pulumi up'
  - expression: variables.name in ["callback-guard", "callback-guard-no-egress"] || object == null || dyn(object).?spec.?egress.orValue([]).size()
      == 0
    message: 'NetworkPolicies add up, so an egress rule here would widen the guard: remove it, and list the destination under
      exceptions in the guard''s policy'
  - expression: '!(request.kind.kind == ''Binding'') || !(''callback-guard/predates-the-guard'' in object.metadata.?labels.orValue({}))'
    message: 'remove the label callback-guard/predates-the-guard: it is for pods that ran before the guard came'
  - expression: '!(request.operation == ''CONNECT'') || !dyn(object).?container.orValue('''').startsWith(''callback-guard-reader-'')'
    message: 'this container can change the firewall, so nobody may enter it: read its log'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: callback-guard.agents.settings
spec:
  policyName: callback-guard.agents.settings
  matchResources:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: agents
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: callback-guard.agents.services
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - v1
      resources:
      - services
      operations:
      - CREATE
      - UPDATE
    - apiGroups:
      - ''
      apiVersions:
      - v1
      resources:
      - services/status
      operations:
      - UPDATE
  variables:
  - name: external
    expression: object.?spec.?externalIPs.orValue([]).filter(a, a != '' && (oldObject == null || !(a in oldObject.?spec.?externalIPs.orValue([]))))
  - name: balanced
    expression: object.?status.?loadBalancer.?ingress.orValue([]).map(i, i.?ip.orValue('')).filter(a, a != '' && (oldObject
      == null || !(a in oldObject.?status.?loadBalancer.?ingress.orValue([]).map(i, i.?ip.orValue('')))))
  validations:
  - expression: variables.external.size() == 0
    message: 'remove externalIPs: the guard''s own traffic to those addresses would come to this Service. Use a LoadBalancer,
      a NodePort or an Ingress'
  - expression: request.?subResource.orValue('') != 'status' || variables.balanced.size() == 0 || authorizer.group('').resource('services').subresource('status').check('patch').allowed()
      || authorizer.group('').resource('services').subresource('status').check('update').allowed()
    message: only a controller that may write services/status in all namespaces can give a load balancer its address
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: callback-guard.agents.services
spec:
  policyName: callback-guard.agents.services
  matchResources:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: agents
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: callback-guard.agents.servers
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - v1
      resources:
      - pods
      operations:
      - CREATE
    - apiGroups:
      - ''
      apiVersions:
      - v1
      resources:
      - pods/ephemeralcontainers
      operations:
      - UPDATE
  variables:
  - name: containers
    expression: (object.spec.?initContainers.orValue([]).filter(c, !(c.name in ["callback-guard-firewall"])) + object.spec.containers).map(c,
      dyn(c)) + object.spec.?ephemeralContainers.orValue([]).map(c, dyn(c))
  validations:
  - expression: object.spec.?initContainers.orValue([]).filter(c, c.name == 'callback-guard-firewall').all(c, c.?command.orValue([])
      == ["/bin/sh", "-c", "/usr/sbin/nft -f /etc/netpolicy/firewall.nft && sha256sum < /etc/netpolicy/firewall.nft > /dev/termination-log"]
      && c.?securityContext.?capabilities.?add.orValue([]) == ['NET_ADMIN'] && !c.securityContext.?privileged.orValue(false)
      && !has(c.ports))
    message: callback-guard-firewall must not be altered
  - expression: object.?spec.?hostNetwork.orValue(false) in [false]
    message: remove hostNetwork
  - expression: object.?spec.?hostPID.orValue(false) in [false]
    message: remove hostPID
  - expression: object.?spec.?hostIPC.orValue(false) in [false]
    message: remove hostIPC
  - expression: object.spec.?volumes.orValue([]).all(v, has(v.configMap) || has(v.csi) || has(v.downwardAPI) || has(v.emptyDir)
      || has(v.ephemeral) || has(v.image) || has(v.persistentVolumeClaim) || has(v.projected) || has(v.secret))
    message: 'use no hostPath or other node-level volume; these are allowed: configMap, csi, downwardAPI, emptyDir, ephemeral,
      image, persistentVolumeClaim, projected, secret'
  - expression: object.?spec.?securityContext.?sysctls.orValue([]).all(x, x.?name.orValue("kernel.shm_rmid_forced") in ["kernel.shm_rmid_forced",
      "net.ipv4.ip_local_port_range", "net.ipv4.ip_local_reserved_ports", "net.ipv4.ip_unprivileged_port_start", "net.ipv4.ping_group_range",
      "net.ipv4.tcp_fin_timeout", "net.ipv4.tcp_keepalive_intvl", "net.ipv4.tcp_keepalive_probes", "net.ipv4.tcp_keepalive_time",
      "net.ipv4.tcp_rmem", "net.ipv4.tcp_syncookies", "net.ipv4.tcp_wmem"])
    message: remove the sysctls that Pod Security does not list as safe
  - expression: object.metadata.?annotations.orValue({}).all(k, !k.startsWith('container.apparmor.security.beta.') || object.metadata.annotations[k].matches('^(runtime/default|localhost/.*|)$'))
    message: remove the unconfined AppArmor annotation
  - expression: object.?spec.?securityContext.?runAsNonRoot.orValue(true) in [true]
    message: 'remove runAsNonRoot: false from the pod, or deploy the guard with allow_root: true'
  - expression: object.?spec.?securityContext.?runAsUser.orValue(1) != 0
    message: 'replace runAsUser: 0 by another user, or deploy the guard with allow_root: true'
  - expression: object.?spec.?securityContext.?seccompProfile.?type.orValue("RuntimeDefault") in ["RuntimeDefault", "Localhost"]
      && object.?spec.?securityContext.?appArmorProfile.?type.orValue("RuntimeDefault") in ["RuntimeDefault", "Localhost"]
    message: remove the Unconfined seccompProfile or appArmorProfile
  - expression: object.?spec.?securityContext.?seLinuxOptions.?type.orValue("") in ["", "container_t", "container_init_t",
      "container_kvm_t", "container_engine_t"] && object.?spec.?securityContext.?seLinuxOptions.?user.orValue("") in [""]
      && object.?spec.?securityContext.?seLinuxOptions.?role.orValue("") in [""]
    message: remove the custom SELinux type, user or role
  - expression: object.?spec.?securityContext.?windowsOptions.?hostProcess.orValue(false) in [false]
    message: remove hostProcess
  - expression: variables.containers.all(c, c.?securityContext.?privileged.orValue(false) in [false] && c.?securityContext.?allowPrivilegeEscalation.orValue(false)
      in [false])
    message: 'remove privileged and allowPrivilegeEscalation: true'
  - expression: variables.containers.all(c, c.?securityContext.?capabilities.?add.orValue([]).all(x, x in ["NET_BIND_SERVICE"]))
    message: of the capabilities, add none but NET_BIND_SERVICE
  - expression: variables.containers.all(c, c.?securityContext.?procMount.orValue("Default") in ["Default"])
    message: remove procMount
  - expression: variables.containers.all(c, c.?ports.orValue([]).all(x, x.?hostPort.orValue(0) in [0]))
    message: remove hostPort
  - expression: variables.containers.all(c, c.?livenessProbe.?httpGet.?host.orValue("") in [""] && c.?livenessProbe.?tcpSocket.?host.orValue("")
      in [""] && c.?readinessProbe.?httpGet.?host.orValue("") in [""] && c.?readinessProbe.?tcpSocket.?host.orValue("") in
      [""] && c.?startupProbe.?httpGet.?host.orValue("") in [""] && c.?startupProbe.?tcpSocket.?host.orValue("") in [""] &&
      c.?lifecycle.?postStart.?httpGet.?host.orValue("") in [""] && c.?lifecycle.?postStart.?tcpSocket.?host.orValue("") in
      [""] && c.?lifecycle.?preStop.?httpGet.?host.orValue("") in [""] && c.?lifecycle.?preStop.?tcpSocket.?host.orValue("")
      in [""])
    message: 'remove host from probes and lifecycle hooks: the kubelet would dial it from outside the firewall'
  - expression: variables.containers.all(c, c.?securityContext.?runAsUser.orValue(1) != 0)
    message: 'replace runAsUser: 0 by another user, or deploy the guard with allow_root: true'
  - expression: variables.containers.all(c, c.?securityContext.?seccompProfile.?type.orValue("RuntimeDefault") in ["RuntimeDefault",
      "Localhost"] && c.?securityContext.?appArmorProfile.?type.orValue("RuntimeDefault") in ["RuntimeDefault", "Localhost"])
    message: remove the Unconfined seccompProfile or appArmorProfile
  - expression: variables.containers.all(c, c.?securityContext.?seLinuxOptions.?type.orValue("") in ["", "container_t", "container_init_t",
      "container_kvm_t", "container_engine_t"] && c.?securityContext.?seLinuxOptions.?user.orValue("") in [""] && c.?securityContext.?seLinuxOptions.?role.orValue("")
      in [""])
    message: remove the custom SELinux type, user or role
  - expression: variables.containers.all(c, c.?securityContext.?windowsOptions.?hostProcess.orValue(false) in [false])
    message: remove hostProcess
  - expression: variables.containers.all(c, !c.?securityContext.?allowPrivilegeEscalation.orValue(true))
    message: 'set allowPrivilegeEscalation: false on every container'
  - expression: variables.containers.all(c, 'ALL' in c.?securityContext.?capabilities.?drop.orValue([]) || ["ALL"].all(each,
      each in c.?securityContext.?capabilities.?drop.orValue([])))
    message: 'set capabilities.drop: [ALL] on every container'
  - expression: variables.containers.all(c, c.?securityContext.?runAsNonRoot.orValue(object.spec.?securityContext.?runAsNonRoot.orValue(false)))
    message: 'set runAsNonRoot: true on the pod or on every container'
  - expression: variables.containers.all(c, c.?securityContext.?seccompProfile.?type.orValue(object.spec.?securityContext.?seccompProfile.?type.orValue(''))
      in ["RuntimeDefault", "Localhost"])
    message: 'set seccompProfile.type: RuntimeDefault on the pod or on every container'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: callback-guard.agents.servers
spec:
  policyName: callback-guard.agents.servers
  matchResources:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: agents-guard
  validationActions:
  - Deny
