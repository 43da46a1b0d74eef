package plugin

import (
	"fmt"

	"github.com/hashicorp/hcl/v2/ext/typeexpr"
	"github.com/hashicorp/hcl/v2/hcldec"
	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/msgpack"

	"connectguard/plugin/internal/pb"
)

// specProto describes one of our schemas to Nomad, which parses the HCL for us.
func specProto(spec hcldec.Spec) *pb.Spec {
	switch spec := spec.(type) {
	case hcldec.ObjectSpec:
		attributes := map[string]*pb.Spec{}
		for name, nested := range spec {
			attributes[name] = specProto(nested)
		}
		return &pb.Spec{Block: &pb.Spec_Object{Object: &pb.Object{Attributes: attributes}}}
	case *hcldec.AttrSpec:
		return &pb.Spec{Block: &pb.Spec_Attr{Attr: &pb.Attr{Name: spec.Name, Type: typeexpr.TypeString(spec.Type), Required: spec.Required}}}
	case *hcldec.BlockSpec:
		return &pb.Spec{Block: &pb.Spec_BlockValue{BlockValue: &pb.Block{Name: spec.TypeName, Required: spec.Required, Nested: specProto(spec.Nested)}}}
	case *hcldec.BlockListSpec:
		return &pb.Spec{Block: &pb.Spec_BlockList{BlockList: &pb.BlockList{Name: spec.TypeName, Nested: specProto(spec.Nested)}}}
	}
	panic(fmt.Sprintf("hclspec.proto has no form for %T", spec))
}

// decodeBlock reads a block as Nomad sends it. An absent one is null.
func decodeBlock(encoded []byte, spec hcldec.Spec) (cty.Value, error) {
	if len(encoded) == 0 {
		return cty.NullVal(hcldec.ImpliedType(spec)), nil
	}
	value, err := msgpack.Unmarshal(encoded, hcldec.ImpliedType(spec))
	if err != nil {
		return cty.NilVal, fmt.Errorf("decode the config that Nomad sent: %w", err)
	}
	return value, nil
}
