# Rendered by a2a-callback-guard. Change the policy, not this file.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: callback-guard-no-egress
  namespace: agents
spec:
  podSelector:
    matchExpressions:
    - key: callback-guard/no-egress
      operator: Exists
  policyTypes:
  - Egress
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: callback-guard
  namespace: agents
spec:
  podSelector:
    matchExpressions:
    - key: callback-guard/no-egress
      operator: DoesNotExist
  policyTypes:
  - Egress
  egress:
  - to:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: agents-guard
      podSelector:
        matchLabels:
          app.kubernetes.io/name: callback-guard
          app.kubernetes.io/component: resolver
    ports:
    - protocol: UDP
      port: 53
    - protocol: TCP
      port: 53
    - protocol: UDP
      port: 61253
    - protocol: TCP
      port: 61253
  - to:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: agents-guard
      podSelector:
        matchLabels:
          app.kubernetes.io/name: callback-guard
          app.kubernetes.io/component: gateway
    ports:
    - protocol: TCP
      port: 8443
    - protocol: TCP
      port: 8444
    - protocol: TCP
      port: 61243
    - protocol: TCP
      port: 61244
  - to:
    - ipBlock:
        cidr: 10.20.0.5/32
    ports:
    - protocol: TCP
      port: 5432
  - to:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: agents-guard
      podSelector:
        matchLabels:
          app.kubernetes.io/name: callback-guard
          app.kubernetes.io/component: canary
    ports:
    - protocol: TCP
      port: 61201
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: default-deny
  namespace: agents-guard
spec:
  podSelector: {}
  policyTypes:
  - Ingress
  - Egress
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: resolver
  namespace: agents-guard
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: callback-guard
      app.kubernetes.io/component: resolver
  policyTypes:
  - Ingress
  - Egress
  ingress:
  - from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: agents
      podSelector:
        matchExpressions:
        - key: callback-guard/no-egress
          operator: DoesNotExist
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: agents-guard
      podSelector:
        matchLabels:
          app.kubernetes.io/name: callback-guard
          app.kubernetes.io/component: gateway
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: agents-guard
      podSelector:
        matchLabels:
          app.kubernetes.io/name: callback-guard
          app.kubernetes.io/component: stand-in
    ports:
    - protocol: UDP
      port: 53
    - protocol: TCP
      port: 53
    - protocol: UDP
      port: 61253
    - protocol: TCP
      port: 61253
  egress:
  - to:
    - ipBlock:
        cidr: 1.0.0.1/32
    - ipBlock:
        cidr: 1.1.1.1/32
    - ipBlock:
        cidr: 2606:4700:4700::1111/128
    ports:
    - protocol: TCP
      port: 853
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: resolver-next
  namespace: agents-guard
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: callback-guard
      app.kubernetes.io/component: resolver
  policyTypes:
  - Ingress
  - Egress
  ingress:
  - from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: agents
      podSelector:
        matchExpressions:
        - key: callback-guard/no-egress
          operator: DoesNotExist
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: agents-guard
      podSelector:
        matchLabels:
          app.kubernetes.io/name: callback-guard
          app.kubernetes.io/component: gateway
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: agents-guard
      podSelector:
        matchLabels:
          app.kubernetes.io/name: callback-guard
          app.kubernetes.io/component: stand-in
    ports:
    - protocol: UDP
      port: 53
    - protocol: TCP
      port: 53
    - protocol: UDP
      port: 61253
    - protocol: TCP
      port: 61253
  egress:
  - to:
    - ipBlock:
        cidr: 1.0.0.1/32
    - ipBlock:
        cidr: 1.1.1.1/32
    - ipBlock:
        cidr: 2606:4700:4700::1111/128
    ports:
    - protocol: TCP
      port: 853
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gateway
  namespace: agents-guard
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: callback-guard
      app.kubernetes.io/component: gateway
  policyTypes:
  - Ingress
  - Egress
  ingress:
  - from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: agents
      podSelector:
        matchExpressions:
        - key: callback-guard/no-egress
          operator: DoesNotExist
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: agents-guard
      podSelector:
        matchLabels:
          app.kubernetes.io/name: callback-guard
          app.kubernetes.io/component: stand-in
    ports:
    - protocol: TCP
      port: 8443
    - protocol: TCP
      port: 8444
    - protocol: TCP
      port: 61243
    - protocol: TCP
      port: 61244
  egress:
  - to:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: agents-guard
      podSelector:
        matchLabels:
          app.kubernetes.io/name: callback-guard
          app.kubernetes.io/component: resolver
    ports:
    - protocol: UDP
      port: 53
    - protocol: TCP
      port: 53
    - protocol: UDP
      port: 61253
    - protocol: TCP
      port: 61253
  - to:
    - ipBlock:
        cidr: 0.0.0.0/0
        except:
        - 0.0.0.0/8
        - 10.0.0.0/8
        - 34.118.224.0/20
        - 35.200.1.2/32
        - 100.64.0.0/10
        - 127.0.0.0/8
        - 161.26.0.0/16
        - 168.63.129.16/32
        - 169.254.0.0/16
        - 172.16.0.0/12
        - 192.0.0.0/24
        - 192.0.2.0/24
        - 192.31.196.0/24
        - 192.52.193.0/24
        - 192.88.99.0/24
        - 192.168.0.0/16
        - 192.175.48.0/24
        - 198.18.0.0/15
        - 198.51.100.0/24
        - 203.0.113.0/24
        - 224.0.0.0/3
    - ipBlock:
        cidr: 2000::/3
        except:
        - 2001::/23
        - 2001:db8::/32
        - 2002::/16
        - 2620:4f:8000::/48
        - 3ffe::/16
        - 3fff::/20
    - ipBlock:
        cidr: 64:ff9b::/96
        except:
        - 64:ff9b::/104
        - 64:ff9b::a00:0/104
        - 64:ff9b::2276:e000/116
        - 64:ff9b::23c8:102/128
        - 64:ff9b::6440:0/106
        - 64:ff9b::7f00:0/104
        - 64:ff9b::a11a:0/112
        - 64:ff9b::a83f:8110/128
        - 64:ff9b::a9fe:0/112
        - 64:ff9b::ac10:0/108
        - 64:ff9b::c000:0/120
        - 64:ff9b::c000:200/120
        - 64:ff9b::c01f:c400/120
        - 64:ff9b::c034:c100/120
        - 64:ff9b::c058:6300/120
        - 64:ff9b::c0a8:0/112
        - 64:ff9b::c0af:3000/120
        - 64:ff9b::c612:0/111
        - 64:ff9b::c633:6400/120
        - 64:ff9b::cb00:7100/120
        - 64:ff9b::e000:0/99
    ports:
    - protocol: TCP
      port: 443
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: canary
  namespace: agents-guard
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: callback-guard
      app.kubernetes.io/component: canary
  policyTypes:
  - Ingress
  ingress:
  - from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: agents
      podSelector:
        matchExpressions:
        - key: callback-guard/no-egress
          operator: DoesNotExist
    ports:
    - protocol: TCP
      port: 61201
    - protocol: TCP
      port: 61202
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: stand-in
  namespace: agents-guard
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: callback-guard
      app.kubernetes.io/component: stand-in
  policyTypes:
  - Egress
  egress:
  - to:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: agents-guard
      podSelector:
        matchLabels:
          app.kubernetes.io/name: callback-guard
          app.kubernetes.io/component: resolver
    ports:
    - protocol: UDP
      port: 53
    - protocol: TCP
      port: 53
    - protocol: UDP
      port: 61253
    - protocol: TCP
      port: 61253
  - to:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: agents-guard
      podSelector:
        matchLabels:
          app.kubernetes.io/name: callback-guard
          app.kubernetes.io/component: gateway
    ports:
    - protocol: TCP
      port: 8443
    - protocol: TCP
      port: 8444
    - protocol: TCP
      port: 61243
    - protocol: TCP
      port: 61244
