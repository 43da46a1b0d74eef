# Read by scripts/release. The packages restart nothing: a new binary takes effect
# at Nomad's next start.
name: connectguard
version: ${VERSION}
arch: ${GOARCH}
platform: linux
section: net
maintainer: connectguard maintainers
description: Nomad plugin that keeps Consul Connect tasks from starting with a dead mesh
rpm:
  buildhost: localhost
contents:
  - src: ${STAGE}/connectguard
    dst: /usr/bin/connectguard
    expand: true
    file_info: {mode: 0755}
  # The default plugin_dir of HashiCorp's Nomad packages.
  - src: /usr/bin/connectguard
    dst: /opt/nomad/data/plugins/connectguard
    type: symlink
  - src: ${STAGE}/README.md
    dst: /usr/share/doc/connectguard/README.md
    expand: true
    file_info: {mode: 0644}
  - src: ${STAGE}/alerts.yml
    dst: /usr/share/connectguard/alerts.yml
    expand: true
    file_info: {mode: 0644}
