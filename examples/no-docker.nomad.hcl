# A Connect service on a node with no container engine. The node needs busybox at
# /bin/busybox, and an Envoy in the plugin's envoy_paths. See docs/driver.md.
job "hello" {
  group "hello" {
    network {
      mode = "bridge"
    }

    service {
      name = "hello"
      port = "8080"

      connect {
        sidecar_service {}

        sidecar_task {
          driver = "connectguard"

          # Nomad cannot start a task whose config is absent or empty.
          config {
            log_level = "info"
          }
        }
      }
    }

    task "app" {
      driver = "exec"

      config {
        command = "/bin/busybox"
        args    = ["httpd", "-f", "-p", "127.0.0.1:8080", "-h", "${NOMAD_TASK_DIR}"]
      }

      template {
        destination = "local/index.html"
        data        = "hello"
      }
    }
  }
}
