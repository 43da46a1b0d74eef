package main

import (
	"errors"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// probes let a test make the stand-in try its confinement, or misbehave. Each
// takes one argument, and the stand-in tries nothing unless it is asked.
var probes = map[string]func(arg string) (string, error){
	"read": func(path string) (string, error) {
		content, err := os.ReadFile(path)
		return string(content), err
	},
	"glob": func(pattern string) (string, error) {
		matches, err := filepath.Glob(pattern)
		return strings.Join(matches, " "), err
	},
	"append": func(path string) (string, error) {
		file, err := os.OpenFile(path, os.O_RDWR|os.O_APPEND|os.O_CREATE, 0o644) // as Envoy opens an access log
		if err != nil {
			return "", err
		}
		_, err = file.WriteString("probe\n")
		return "", errors.Join(err, file.Close())
	},
	"run": func(path string) (string, error) {
		output, err := exec.Command(path, "--version").CombinedOutput()
		return string(output), err
	},
	"dial": func(socket string) (string, error) {
		conn, err := net.DialTimeout("unix", socket, timeout)
		if err != nil {
			return "", err
		}
		return "", conn.Close()
	},
	"listen": func(address string) (string, error) {
		listener, err := net.Listen("tcp", address)
		if err != nil {
			return "", err
		}
		return "", listener.Close()
	},
	"setuid": withNumber(func(uid int) (string, error) { return "", syscall.Setuid(uid) }),
	// cores asks for every core, and returns how many it got.
	"cores": func(string) (string, error) {
		var all, got unix.CPUSet
		all.Fill()
		err := errors.Join(unix.SchedSetaffinity(os.Getpid(), &all), unix.SchedGetaffinity(os.Getpid(), &got))
		return strconv.Itoa(got.Count()), err
	},
	"allocate": withNumber(func(mebibytes int) (string, error) {
		memory, err := unix.Mmap(-1, 0, mebibytes<<20, unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
		for i := 0; i < len(memory); i += os.Getpagesize() {
			memory[i] = 1
		}
		return "", err
	}),
	"spin": inBackground(func(seconds int) {
		for end := time.Now().Add(time.Duration(seconds) * time.Second); time.Now().Before(end); { //nolint:revive // the loop is the work
		}
	}),
	"count": inBackground(func(milliseconds int) {
		for line := 1; ; line++ {
			fmt.Println("line", line)
			time.Sleep(time.Duration(milliseconds) * time.Millisecond)
		}
	}),
	"exit": inBackground(func(code int) {
		time.Sleep(100 * time.Millisecond) // for the answer to leave
		os.Exit(code)
	}),
	"ignore": withNumber(func(number int) (string, error) {
		signal.Ignore(syscall.Signal(number))
		return "", nil
	}),
}

func withNumber(probe func(int) (string, error)) func(string) (string, error) {
	return func(arg string) (string, error) {
		number, err := strconv.Atoi(arg)
		if err != nil {
			return "", err
		}
		return probe(number)
	}
}

func inBackground(probe func(int)) func(string) (string, error) {
	return withNumber(func(number int) (string, error) {
		go probe(number)
		return "", nil
	})
}

// serveProbe answers "ok: " and the result, or "failed: " and the error.
func serveProbe(w http.ResponseWriter, request *http.Request) {
	probe, found := probes[request.PathValue("name")]
	if !found {
		http.NotFound(w, request)
		return
	}
	if result, err := probe(request.FormValue("arg")); err != nil {
		fmt.Fprint(w, "failed: ", err)
	} else {
		fmt.Fprint(w, "ok: ", result)
	}
}

// logSignals logs SIGUSR1, on which Envoy reopens its logs.
func logSignals() {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGUSR1)
	go func() {
		for received := range signals {
			log.Printf("caught %v", received)
		}
	}()
}
