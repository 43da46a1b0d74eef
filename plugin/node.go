package plugin

import (
	"google.golang.org/protobuf/types/known/timestamppb"

	"connectguard/driver"
	"connectguard/plugin/internal/pb"
)

// driverServer adapts a Driver to gRPC. Its streams stay open for as long as
// Nomad wants them: Nomad reopens a closed one with no pause.
type driverServer struct {
	pb.UnimplementedDriverServer
	driver *driver.Driver
}

func (s *driverServer) Fingerprint(_ *pb.FingerprintRequest, stream pb.Driver_FingerprintServer) error {
	return s.driver.Fingerprints(stream.Context(), func(f driver.Fingerprint) error {
		response := &pb.FingerprintResponse{Attributes: map[string]*pb.Attribute{}, Health: pb.HealthState_HEALTH_UNHEALTHY, HealthDescription: f.Description}
		if f.Healthy {
			response.Health = pb.HealthState_HEALTH_HEALTHY
		}
		for name, value := range f.Attributes {
			response.Attributes[name] = &pb.Attribute{Value: &pb.Attribute_StringVal{StringVal: value}}
		}
		return stream.Send(response)
	})
}

func (s *driverServer) TaskEvents(_ *pb.TaskEventsRequest, stream pb.Driver_TaskEventsServer) error {
	return s.driver.Events(stream.Context(), func(e driver.Event) error {
		return stream.Send(&pb.DriverTaskEvent{
			AllocId: e.AllocID, TaskName: e.TaskName, Timestamp: timestamppb.New(e.Time), Message: e.Message, Annotations: e.Details,
		})
	})
}
