format: 1
metrics:
  address: 127.0.0.1:9853
  tls: {certificate: /etc/a.crt, key: /etc/a.key, clientCA: /etc/clients.pem}
allowedUrls: [https://mirror.example/k0s/]
allowedDirectories: [/srv]
trustedKeys: [/etc/release.pem]
downloads:
  proxy: {url: "http://proxy.example:3128", username: box, passwordFile: /etc/proxy-password, bypass: [.site.example]}
  caFiles: [/etc/site-ca.pem]
  credentials:
    - {url: "https://mirror.example/k0s/", username: edge, passwordFile: /etc/mirror-password}
    - {url: "https://files.example/", tokenFile: /etc/token}
hookTimeout: 1m
