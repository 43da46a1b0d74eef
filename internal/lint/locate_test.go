package lint

import (
	"strings"
	"testing"
)

func imagePath(group, service int, groupName, serviceName string) path {
	return path{}.at("group", "TaskGroups", group, groupName).at("service", "Services", service, serviceName).
		to("connect", "Connect").to("sidecar_task", "SidecarTask").to("config", "Config").to("image", "image")
}

func TestHCLLines(t *testing.T) {
	const content = `job "j" {
  group "a" {
    service { name = "same" }
    service {
      name = "same"
      connect {
        sidecar_task {
          config {
            image = "é"
          }
        }
      }
    }
    service { name = var.name }
  }
  dynamic "group" {
    content {
      service { name = "fixed" }
      dynamic "service" {
        content {
          name = service.value
          connect {}
        }
      }
    }
  }
  group "z" {}
}`
	for _, newline := range []string{"\n", "\r\n"} {
		line := hclLocator(newSource("f", strings.ReplaceAll(content, "\n", newline), nil).body())
		for want, p := range map[int]path{
			3: imagePath(0, 0, "a", "same"), 9: imagePath(0, 1, "a", "same"), 14: imagePath(0, 2, "a", "computed"),
			18: imagePath(1, 0, "made", "fixed"), 22: imagePath(2, 3, "made", "x"), 27: imagePath(3, 0, "z", ""),
		} {
			if got := line(p); got != want {
				t.Errorf("%v is on line %d, want %d", p, got, want)
			}
		}
	}
}

func TestJSONLines(t *testing.T) {
	line := jsonLocator(`

  {"job": {"Name": "é", "taskgroups": [
  {"Services": null},
  {"Services": [
    {},
    {"Connect": {"SidecarTask": {"Config": {
      "args": ["image"],
      "image":
        "x"}}}}]}]}}`)
	for want, p := range map[int]path{4: imagePath(0, 0, "", ""), 6: imagePath(1, 0, "", ""), 9: imagePath(1, 1, "", "")} {
		if got := line(p); got != want {
			t.Errorf("%v is on line %d, want %d", p, got, want)
		}
	}
}
