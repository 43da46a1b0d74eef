package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"
)

const (
	timeout = 10 * time.Second
	// apiPort is where the test cluster serves each host's Consul API to stand-ins.
	apiPort = "8498"
)

var api = http.Client{Timeout: timeout, Transport: &http.Transport{DialContext: dialHost}}

// dialHost finds the host on loopback, or else at the first address of the bridge's subnet.
func dialHost(ctx context.Context, network, _ string) (net.Conn, error) {
	var dialer net.Dialer
	conn, err := dialer.DialContext(ctx, network, "127.0.0.1:"+apiPort)
	if err == nil {
		return conn, nil
	}
	addresses, listErr := net.InterfaceAddrs()
	if listErr != nil {
		return nil, listErr
	}
	for _, address := range addresses {
		if subnet, ok := address.(*net.IPNet); ok && subnet.IP.To4() != nil && !subnet.IP.IsLoopback() {
			gateway := subnet.IP.Mask(subnet.Mask)
			gateway[len(gateway)-1]++
			return dialer.DialContext(ctx, network, net.JoinHostPort(gateway.String(), apiPort))
		}
	}
	return nil, err
}

func (b bootstrap) get(path string, answer any) error {
	request, err := http.NewRequest(http.MethodGet, "http://consul/v1/"+path, nil)
	if err != nil {
		return err
	}
	request.Header.Set("X-Consul-Token", b.token)
	response, err := api.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return err
	}
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s: %s", path, response.Status, body)
	}
	return json.Unmarshal(body, answer)
}
